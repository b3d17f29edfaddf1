apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: tercet
spec:
  protocolVersions: [v2, grpc-v2]
  supportedModelFormats:
    - name: triton # A whole model repository.
      version: "2"
    - name: onnx # The same layout, as for KServe's own Triton runtime: NAME/1/model.onnx.
      version: "1"
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  containers:
    - name: kserve-container
      image: tercet # Built from the Dockerfile beside this. Give the name that you pushed it under.
      args:
        - --model-repository=/mnt/models
        - --http-port=8080
        - --grpc-port=9000
        - --log-format=json
        - --exit-timeout-secs=15
        - --http-max-input-size=33554432
        - --http-max-json-size=8388608
        - --grpc-max-message-size=33554432
        - --max-request-bytes=268435456
      startupProbe: # No port listens until the models have loaded. This allows ten minutes.
        httpGet: {path: /v2/health/live, port: 8080}
        periodSeconds: 2
        failureThreshold: 300
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        timeoutSeconds: 5
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
      lifecycle:
        preStop: # Keep accepting until the pod has left the Service's endpoints.
          exec: {command: [sleep, "5"]}
      resources:
        requests: {cpu: "2", memory: 2Gi}
        limits: {memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: models
  annotations:
    # Knative forbids `lifecycle` and `terminationGracePeriodSeconds`. Before KServe 0.16, this
    # mode's name is RawDeployment.
    serving.kserve.io/deploymentMode: Standard
spec:
  predictor:
    terminationGracePeriodSeconds: 45 # The pause, the drain and `finalize`, with some to spare.
    model:
      runtime: tercet
      modelFormat: {name: triton}
      protocolVersion: v2
      storageUri: pvc://models # The folder that holds a folder for each model.
