# In place of attnd.yaml, on a cluster with KServe. Set `image` to where you have pushed yours.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata: {name: attention}
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 16
    # In seconds. KServe's default is below attnd's --timeout-ms; Knative allows no more than this.
    timeout: 600
    containers:
      - name: kserve-container
        image: attnd:0.1.0
        ports:
          - {containerPort: 8080, protocol: TCP}
        env:
          - {name: PROTOCOL, value: v2}
          - {name: ATTND_PORT, value: "8080"} # or a Service named attnd would set it
          - {name: ATTND_DRAIN_DELAY_S, value: "10"}
          - {name: ATTND_DRAIN_TIMEOUT_S, value: "15"} # within the default grace period
          # kubectl create secret generic attnd --from-literal key=...
          - name: ATTND_API_KEY
            valueFrom:
              secretKeyRef: {name: attnd, key: key}
        resources:
          requests: {cpu: "4", memory: 8Gi}
          limits: {cpu: "4", memory: 8Gi}
        livenessProbe:
          httpGet: {path: /v2/health/live, port: 8080}
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /v2/health/ready, port: 8080}
        securityContext:
          runAsNonRoot: true
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
