# Two Bulkhead pods behind a Service. Build the image from tools/deploy/Dockerfile, push it where
# your cluster can pull it, and put its name below. Size the resources for your model.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bulkhead
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: bulkhead}
  template:
    metadata:
      labels: {app.kubernetes.io/name: bulkhead}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      # More than --drain-delay and --drain-timeout together.
      terminationGracePeriodSeconds: 330
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: bulkhead
          # No such image is published. Give your own's name, and remove the policy.
          image: bulkhead
          imagePullPolicy: Never
          args:
            - serve
            - --hf-repo=Qwen/Qwen2.5-1.5B-Instruct-GGUF:Q4_K_M
            - --metrics
            - --log-format=json
            - --drain-delay=10
            - --drain-timeout=300
          ports:
            - {name: http, containerPort: 8080}
          # Threads and the cache are sized from the limits. For a GPU, add nvidia.com/gpu: 1.
          resources:
            limits: {cpu: "4", memory: 8Gi}
          # Up to an hour to download and load.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 1800
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          # Not /health, which fails while a worker is replaced. The broker answers this route, and
          # a broker that answers mends the rest without losing a request.
          livenessProbe:
            httpGet: {path: /v1/models, port: http}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        # With a PersistentVolumeClaim here, a new pod does not download the model again.
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: bulkhead
spec:
  selector: {app.kubernetes.io/name: bulkhead}
  # A client stays with the pod that has its prompts in the cache.
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: bulkhead
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: bulkhead}
