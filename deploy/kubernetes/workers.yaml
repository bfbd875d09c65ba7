# Checked against Kubernetes' schemas, but never run on a cluster. See docs/clusters.md.
apiVersion: v1
kind: Service
metadata:
  name: coda-workers
spec:
  clusterIP: None  # The name resolves to each ready pod, and the gateway chooses among them.
  selector:
    app.kubernetes.io/name: coda-worker
  ports:
    - name: http
      port: 8000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coda-worker
spec:
  replicas: 2
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate:
      maxSurge: 0  # There is seldom a spare GPU.
      maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: coda-worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: coda-worker
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 230
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: worker
          image: coda-worker
          args:
            - worker
            - Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8
            - --host=0.0.0.0
            - --port=8000
            - --tensor-parallel-size=1
            - --dram=64GiB
            - --remote-kv=eth0  # Only with a network plugin that enforces the NetworkPolicy below.
          env:
            - name: CODA_WORKER_KEY
              valueFrom:
                secretKeyRef: {name: coda, key: worker-key}
            - name: CODA_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: coda, key: admin-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: coda, key: hf-token, optional: true}
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "8"
              memory: 96Gi  # Shared memory counts: --dram, and 32Gi for the engine.
            limits:
              memory: 96Gi
              nvidia.com/gpu: "1"
          securityContext:
            allowPrivilegeEscalation: false
            seccompProfile: {type: RuntimeDefault}
          startupProbe:  # 30 minutes to download, load and compile.
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 10
          # A worker whose engine dies or hangs exits by itself. This catches an API server that
          # hangs. /health does not wait for the engine, so a long prefill never fails it.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
            terminationGracePeriodSeconds: 1  # It has nothing to drain, so skip preStop's wait.
          lifecycle:
            preStop:
              # SIGTERM ends open requests at once. Before it, the pod's address leaves DNS
              # (up to 35 s), the gateway lets its requests finish (--drain-timeout), and other
              # pods take its sessions over (--hand-over-timeout).
              exec:
                command: [sleep, "200"]
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: cache, mountPath: /root/.cache}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 72Gi}  # --dram, and room for NCCL.
        - name: cache  # Weights and compiled kernels. A volume that lasts shortens the next start.
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: coda-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: coda-worker
---
# Whoever reaches a worker's ports for KV can read its sessions' KV. Those ports are chosen anew at
# each start, so all but the HTTP port are closed to everything except the other workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: coda-worker
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: coda-worker
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: coda-worker
