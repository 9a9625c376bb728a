# For caches: each replica has a volume, and all share a bucket. Put HAProxy in front of the Service.
# Set `image` to where you have pushed yours, and make the secret:
#   kubectl create secret generic attnd-caches --from-literal ATTND_API_KEY=... \
#     --from-literal ATTND_STORE_URL=... --from-literal AWS_REGION=... \
#     --from-literal AWS_ACCESS_KEY_ID=... --from-literal AWS_SECRET_ACCESS_KEY=...
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: attnd-caches}
spec:
  serviceName: attnd-caches
  replicas: 2
  selector:
    matchLabels: {app: attnd-caches}
  template:
    metadata:
      labels: {app: attnd-caches}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120 # unsaved caches are written after the drain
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
            - secretRef: {name: attnd-caches}
          env:
            - {name: ATTND_DATA_DIR, value: /var/lib/attnd/data}
            - {name: ATTND_DATA_LIMIT, value: 90G}
            - {name: ATTND_DRAIN_DELAY_S, value: "10"}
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
metadata: {name: attnd-caches}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # so that a draining replica keeps its caches until it ends
  selector: {app: attnd-caches}
  ports:
    - {name: http, port: 8080, targetPort: http}
