kind: nla_model
role: av
d_model: 576
extraction:
  injection_scale: 12.0
  mse_scale: 24.0
tokens:
  injection_char: <empty_output>
  injection_token_id: 16
  injection_left_neighbor_id: 1
  injection_right_neighbor_id: 42
prompt_templates:
  av: '<|im_start|>{injection_char}:'
nlaudit:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
  block: 14
  config:
    vocab_size: 49152
    hidden_size: 576
    bos_token_id: 1
    eos_token_id: 2
    pad_token_id: 2
    num_hidden_layers: 2
    tie_word_embeddings: false
    num_attention_heads: 9
    intermediate_size: 256
  chat_template: '{% for message in messages %}{% if message.content is string %}{{
    message.content }}{% else %}{% for part in message.content %}{{ part.text }}{%
    endfor %}{% endif %}{% endfor %}'
  max_tokens: 40
