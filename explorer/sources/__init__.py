"""What is explored: a module, a model's name or a bare `.pte`, with its inputs."""
