# Servers that share each cache between them. See docs/cluster.md. Clients call every pod by name:
#   attnd.Cluster([f"http://attnd-cluster-{n}.attnd-cluster:8080" for n in range(2)], api_key=...)
# Set `image` to where you have pushed yours, and make the secret:
#   kubectl create secret generic attnd-cluster --from-literal ATTND_API_KEY=... \
#     --from-literal ATTND_STORE_URL=... --from-literal AWS_REGION=... \
#     --from-literal AWS_ACCESS_KEY_ID=... --from-literal AWS_SECRET_ACCESS_KEY=...
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: attnd-cluster}
spec:
  serviceName: attnd-cluster
  replicas: 2 # caches belong to this number, so do not autoscale it
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: attnd-cluster}
  template:
    metadata:
      labels: {app: attnd-cluster}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120 # unsaved caches are written after the drain
      topologySpreadConstraints: # a step is bound by memory bandwidth, which each node adds to
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: attnd-cluster}
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: attnd
          image: attnd:0.1.0
          ports:
            - {name: http, containerPort: 8080}
          envFrom:
            - secretRef: {name: attnd-cluster}
          env:
            - {name: ATTND_DATA_DIR, value: /var/lib/attnd/data}
            - {name: ATTND_DATA_LIMIT, value: 90G}
          volumeMounts:
            - {name: data, mountPath: /var/lib/attnd}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata: {name: attnd-cluster}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # so that a pod's name resolves as soon as it restarts
  selector: {app: attnd-cluster}
  ports:
    - {name: http, port: 8080, targetPort: http}
