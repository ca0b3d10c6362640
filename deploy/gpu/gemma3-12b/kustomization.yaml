# The gemma3-12b profile on three 80 GB GPUs. See docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: nlaudit

resources: [../../kubernetes]
components: [../vllm]

configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      - NLAUDIT_PROFILE=gemma3-12b  # Or the path of a tuned profile.
      - PROFILE_NAME=gemma3-12b  # That profile's `name`.

patches:
  - target: {kind: Deployment, name: reader}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/resources/limits/memory, value: 12Gi}
