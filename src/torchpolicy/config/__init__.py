"""From Hydra overrides to one typed, validated `Config`."""
