# orcast on an existing Kafka and Redis. See docs/guides/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: {app.kubernetes.io/name: orcast}
    includeSelectors: true
images:
  # Build the Dockerfile, push the image, and name it here.
  - {name: orcast, newName: registry.example.org/orcast, newTag: 0.3.0}
configMapGenerator:
  - {name: orcast-settings, files: [settings.toml]}
resources: [model.yaml, worker.yaml, board.yaml, archive.yaml, notify.yaml, hl7.yaml]
