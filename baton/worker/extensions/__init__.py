"""Features that plug into the model runner, each as a `RunnerExtension`."""
