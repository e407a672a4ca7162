# Replicas that pull their states before they start, and then only read them.
# Checked against the Kubernetes schema, and never run on a cluster.
# Set the image (see Dockerfile), the bundle's URL and the secret that holds its credentials.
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
      initContainers:
        - name: pull
          image: &image prefixstore:0.1.0
          args: [pull, "s3://my-bucket/prompts", --store, /store]
          envFrom:
            - secretRef: {name: prefixstore-bundle}
          securityContext: &restricted
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /store}
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: server
          image: *image
          # The model and arguments must give the fingerprint that the bundle was built for.
          args: [serve, Qwen/Qwen3.5-0.8B, --store, /store, --host-budget, 2GiB, --max-model-len, "4096"]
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
          securityContext: *restricted
          volumeMounts:
            - {name: store, mountPath: /store, readOnly: true}
            - {name: home, mountPath: /home/prefixstore}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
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
