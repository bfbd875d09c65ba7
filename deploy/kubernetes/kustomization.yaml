# Checked against Kubernetes' schemas, but never run on a cluster. See docs/clusters.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - workers.yaml
  - gateway.yaml
images:
  - name: coda-worker
    newName: registry.example.com/coda-worker
    newTag: 0.1.0
  - name: coda-gateway
    newName: registry.example.com/coda-gateway
    newTag: 0.1.0
