# The qwen2.5-7b profile on one 80 GB GPU, with the in-process reader. See docs/deploying.md.
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up

x-settings: &settings
  NLAUDIT_PROFILE: ${NLAUDIT_PROFILE:-qwen2.5-7b}
  NLAUDIT_VERBALIZER_URL: http://verbalizer:8000
  NLAUDIT_JUDGE_URL: http://judge:8000/v1
  NLAUDIT_VLLM_KEY_FILE: /run/secrets/nlaudit/vllm_key
  NLAUDIT_JUDGE_KEY_FILE: /run/secrets/nlaudit/vllm_key

# The three GPU services start sequentially: vLLM measures free memory at startup.
services:
  export:
    extends: {file: docker-compose.vllm.yml, service: export}

  verbalizer:
    extends: {file: docker-compose.vllm.yml, service: verbalizer}
    command: [/export/verbalizer.sh, --host=0.0.0.0, --gpu-memory-utilization=0.37]
    environment: {CUDA_VISIBLE_DEVICES: "0"}

  judge:
    extends: {file: docker-compose.vllm.yml, service: judge}
    command: [--gpu-memory-utilization=0.28]
    environment: {CUDA_VISIBLE_DEVICES: "0"}
    depends_on:
      verbalizer: {condition: service_healthy}

  reader:
    build:
      args: {TORCH: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
    environment:
      <<: *settings
      NLAUDIT_DEVICE: cuda
      NLAUDIT_READER_CACHE_MB: "8192"
    depends_on:
      judge: {condition: service_healthy}

  gateway:
    environment: *settings
  explainer:
    environment: *settings
  notifier:
    environment: *settings

volumes:
  export:
