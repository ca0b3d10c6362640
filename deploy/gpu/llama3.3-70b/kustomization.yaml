# The llama3.3-70b profile on nine 80 GB GPUs. See docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: nlaudit

resources: [../../kubernetes]
components: [../vllm]

configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      - NLAUDIT_PROFILE=llama3.3-70b  # Or the path of a tuned profile.
      - PROFILE_NAME=llama3.3-70b  # That profile's `name`.

patches:
  - target: {kind: StatefulSet, name: vllm-(reader|verbalizer)}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu, value: 4}
  - target: {kind: PersistentVolumeClaim}
    patch: |
      - {op: replace, path: /spec/resources/requests/storage, value: 400Gi}
  - target: {kind: Deployment, name: reader}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/resources/limits/memory, value: 24Gi}
