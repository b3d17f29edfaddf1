# tercet disaggregated -c docs/examples/disaggregated.yaml --start-servers
hostname: localhost
port: 8000
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_retries: 1
context_servers:
  num_instances: 1
  max_num_tokens: 512
  max_batch_size: 64
  urls: ["localhost:8001"]
generation_servers:
  num_instances: 1
  max_num_tokens: 256
  max_batch_size: 32
  urls: ["localhost:8002"]
