"""The OpenAI-compatible protocol, with the extensions of vLLM and FastDeploy."""
