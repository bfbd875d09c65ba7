# Checked against Kubernetes' schemas, but never run on a cluster. See docs/clusters.md.
apiVersion: v1
kind: Service
metadata:
  name: coda
spec:
  selector:
    app.kubernetes.io/name: coda-gateway
  sessionAffinity: ClientIP
  ports:
    - name: http
      port: 8000
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: coda-history
spec:
  accessModes: [ReadWriteOnce]  # A disk, and not a network file system.
  resources:
    requests:
      storage: 6Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coda-gateway
spec:
  replicas: 1
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: coda-gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: coda-gateway
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 140
      securityContext:
        fsGroup: 2000
        fsGroupChangePolicy: OnRootMismatch
      affinity:
        podAffinity:  # In a rollout two gateways write to the history, so they need one node.
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: coda-gateway
      containers:
        - name: gateway
          image: coda-gateway
          args:
            - gateway
            - --host=0.0.0.0
            - --port=8000
            - --worker-dns=http://coda-workers:8000
            - --api-key-file=/etc/coda/api-keys
            - --history=/var/lib/coda/history.sqlite
            - --drain-timeout=120
            - --hand-over-timeout=30
            - --log-format=json
          env:
            - name: CODA_WORKER_KEY
              valueFrom:
                secretKeyRef: {name: coda, key: worker-key}
            - name: CODA_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: coda, key: admin-key}
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "1"
              memory: 1Gi
            limits:
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          # Not /health: with no worker, clients should get the gateway's 503 and its Retry-After,
          # and an operator the dashboard.
          readinessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # Until the service sends it no new connections.
              exec:
                command: [sleep, "10"]
          volumeMounts:
            - {name: keys, mountPath: /etc/coda, readOnly: true}  # A subPath would never update.
            - {name: history, mountPath: /var/lib/coda}
      volumes:
        - name: keys
          secret:
            secretName: coda
            items:
              - {key: api-keys, path: api-keys}
        - name: history
          persistentVolumeClaim: {claimName: coda-history}
