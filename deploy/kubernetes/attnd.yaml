# For stateless calls: the Service sends a connection to any pod, and the autoscaler removes pods.
# Set `image` to where you have pushed yours. Prometheus needs the key to scrape a pod.
apiVersion: apps/v1
kind: Deployment
metadata: {name: attnd}
spec:
  selector:
    matchLabels: {app: attnd}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: attnd}
    spec:
      enableServiceLinks: false # or the Service would set ATTND_PORT=tcp://...
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45 # above the two drain settings together
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: attnd
          image: attnd:0.1.0
          ports:
            - {name: http, containerPort: 8080}
          env:
            - {name: ATTND_DRAIN_DELAY_S, value: "10"}
            - {name: ATTND_DRAIN_TIMEOUT_S, value: "30"}
            # kubectl create secret generic attnd --from-literal key=...
            - name: ATTND_API_KEY
              valueFrom:
                secretKeyRef: {name: attnd, key: key}
          resources: # threads and memory limits follow these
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
---
apiVersion: v1
kind: Service
metadata: {name: attnd}
spec:
  selector: {app: attnd}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: attnd}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: attnd}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu # attnd's threads never spin, so its CPU time is work
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: attnd}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: attnd}
