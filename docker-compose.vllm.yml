# A released profile with its reader, verbalizer and judge on vLLM. See docs/deploying.md.
#   docker compose --env-file deploy/gpu/PROFILE/compose.env \
#     -f docker-compose.yml -f docker-compose.vllm.yml up

x-settings: &settings
  NLAUDIT_PROFILE: ${NLAUDIT_PROFILE:-qwen2.5-7b}
  NLAUDIT_READER_URL: http://vllm-reader:8000
  NLAUDIT_VERBALIZER_URL: http://verbalizer:8000
  NLAUDIT_JUDGE_URL: http://judge:8000/v1
  NLAUDIT_VLLM_KEY_FILE: /run/secrets/nlaudit/vllm_key
  NLAUDIT_JUDGE_KEY_FILE: /run/secrets/nlaudit/vllm_key

x-vllm-environment: &vllm-environment
  HF_TOKEN: ${HF_TOKEN:-}
  HOME: /home/nlaudit/.cache/vllm-home
  HF_HOME: /home/nlaudit/.cache/huggingface
  USER: nlaudit  # torch asks for the user's name, and the image has no user 10001.
  VLLM_NO_USAGE_STATS: "1"

x-vllm: &vllm
  image: vllm/vllm-openai:v0.36.0
  restart: unless-stopped
  user: "10001"  # The owner of the shared model cache.
  shm_size: 8g
  # Runs the command in the file $0, followed by the service's own `command`.
  entrypoint:
    - sh
    - -c
    - export VLLM_API_KEY="$$(cat /run/secrets/vllm/api_key)"; eval "exec $$(cat "$$0")" '"$$@"'
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
  volumes:
    - vllm-secrets:/run/secrets/vllm:ro
    - export:/export:ro
    - models:/home/nlaudit/.cache
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://localhost:8000/health')"]
    interval: 10s
    start_period: 2h  # The first start downloads up to 140 GB.
  depends_on:
    secrets: {condition: service_completed_successfully}
    export: {condition: service_completed_successfully}

services:
  # Writes each server's files and `vllm serve` command, with the model's revision and GPU count.
  export:
    build: .
    entrypoint:
      - sh
      - -ec
      - |
        rm -rf /export/reader /export/verbalizer
        nlaudit export /export/reader --reader "$$@" > /export/reader.sh
        nlaudit export /export/verbalizer "$$@" > /export/verbalizer.sh
      - export
    command: ["--gpu-memory-gib=${GPU_MEMORY_GIB:-80}", --gpu-memory-utilization=0.9]
    environment:
      NLAUDIT_PROFILE: ${NLAUDIT_PROFILE:-qwen2.5-7b}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - export:/export
      - models:/home/nlaudit/.cache
      - ${PROFILE_DIRECTORY:-./deploy/profiles}:/profiles:ro

  vllm-reader:
    <<: *vllm
    command: [/export/reader.sh, --host=0.0.0.0]
    environment:
      <<: *vllm-environment
      CUDA_VISIBLE_DEVICES: ${READER_GPUS:-0}

  verbalizer:
    <<: *vllm
    command: [/export/verbalizer.sh, --host=0.0.0.0]
    environment:
      <<: *vllm-environment
      CUDA_VISIBLE_DEVICES: ${VERBALIZER_GPUS:-1}

  judge:
    <<: *vllm
    entrypoint:
      - sh
      - -c
      - >-
        export VLLM_API_KEY="$$(cat /run/secrets/vllm/api_key)"; exec vllm serve
        Qwen/Qwen2.5-7B-Instruct --generation-config=vllm --max-model-len=2048 "$$@"
      - judge
    command: [--gpu-memory-utilization=0.9]
    environment:
      <<: *vllm-environment
      CUDA_VISIBLE_DEVICES: ${JUDGE_GPUS:-2}

  gateway:
    environment: *settings
  reader:
    environment: *settings
  explainer:
    environment: *settings
  notifier:
    environment: *settings

volumes:
  export:
