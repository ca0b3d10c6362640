# What every GPU recipe adds to deploy/kubernetes: three vLLM servers and a shared model cache.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - servers.yaml
  - shared.yaml

patches:
  - path: pod.yaml
    target: {kind: StatefulSet, labelSelector: tier=vllm}
  - path: export.yaml
    target: {kind: StatefulSet, name: vllm-(reader|verbalizer)}
  - target: {kind: Deployment}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            securityContext: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
            volumes:
              - {name: models, emptyDir: null, persistentVolumeClaim: {claimName: models}}

configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      # To add a replica, scale its StatefulSet and append its URL.
      - NLAUDIT_READER_URL=http://vllm-reader-0.vllm-reader:8000
      - NLAUDIT_VERBALIZER_URL=http://vllm-verbalizer-0.vllm-verbalizer:8000
      - NLAUDIT_JUDGE_URL=http://vllm-judge:8000/v1
      - NLAUDIT_VLLM_KEY_FILE=/etc/nlaudit/vllm_key
      - NLAUDIT_JUDGE_KEY_FILE=/etc/nlaudit/vllm_key
      - NLAUDIT_READER_JOBS=8  # The reader's memory limit depends on it: see docs/sizing.md.

replacements:
  # Stream names contain the profile's name, whereas NLAUDIT_PROFILE may be a path.
  - source: {kind: ConfigMap, name: settings, fieldPath: data.PROFILE_NAME}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.*.metadata.stream]
        options: {delimiter: ":", index: 3}
  - source: {kind: Deployment, name: gateway, fieldPath: spec.template.spec.containers.0.image}
    targets:
      - select: {kind: StatefulSet, name: vllm-reader}
        fieldPaths: [spec.template.spec.initContainers.0.image]
      - select: {kind: StatefulSet, name: vllm-verbalizer}
        fieldPaths: [spec.template.spec.initContainers.0.image]
