# tercet disaggregated -c docs/examples/disaggregated-llama-cpp.yaml
engine: llama.cpp
slot_save_path: /dev/shm/kv
context_servers:
  urls: ["localhost:8001"]
generation_servers:
  urls: ["localhost:8002"]
