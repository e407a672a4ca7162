# Replicas that follow the prompts in a ConfigMap, and build their own states. An edit to it reaches
# them with no restart. To follow a bundle instead, give --follow its URL, and add its credentials.
# Checked against the Kubernetes schema, and never run on a cluster. Set the image (see Dockerfile).
apiVersion: v1
kind: ConfigMap
metadata:
  name: prompts
data:
  prefixstore.toml: |
    [[prompt]]
    file = "intent.txt"
  intent.txt: |
    Sort the customer's message into refund, delivery or other. Answer with that word alone.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefixstore
spec:
  replicas: 2
  selector:
    matchLabels: {app: prefixstore}
  template:
    metadata:
      labels: {app: prefixstore}
    spec:
      # A service's variables, such as PREFIXSTORE_PORT, are of no use to the pod.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: prefixstore:0.2.0
          args:
            - serve
            - Qwen/Qwen3.5-0.8B
            - --revision=2fc06364715b967f1860aea9cf38778875588b17
            - --max-model-len=4096
            - --store=/store
            - --host-budget=2GiB
            - --follow=/prompts/prefixstore.toml
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 24Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # Not with subPath: Kubernetes never updates such a mount.
            - {name: prompts, mountPath: /prompts, readOnly: true}
            - {name: store, mountPath: /store}
            - {name: home, mountPath: /home/prefixstore}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: prompts, configMap: {name: prompts}}
        - {name: store, emptyDir: {}}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: prefixstore
spec:
  selector: {app: prefixstore}
  ports:
    - {name: http, port: 80, targetPort: http}
