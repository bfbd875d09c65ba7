# LiteLLM in front of Coda's gateway. See docs/access.md. tests/clients/test_litellm.py runs this.
model_list:
  # Name each model. Behind a wildcard, LiteLLM asks for Responses unstreamed, with no heartbeats.
  - model_name: Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8
    litellm_params:
      model: hosted_vllm/Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8
      api_base: os.environ/CODA_URL  # With /v1, such as http://coda:8000/v1.
      api_key: os.environ/CODA_PROXY_KEY
    model_info:
      # Without /v1/messages here, LiteLLM translates Claude Code's requests into another API.
      supported_endpoints: [/v1/chat/completions, /v1/responses, /v1/messages]

general_settings:
  # Passes on the headers that begin with x-, which name an agent's session and lower its class.
  forward_client_headers_to_llm_api: true

litellm_settings:
  # Adds the user and the team of the caller's key. It needs the setting above.
  add_user_information_to_llm_headers: true

router_settings:
  # The gateway has tried its other workers already, and a 429 is often about one user only.
  num_retries: 0
  disable_cooldowns: true
