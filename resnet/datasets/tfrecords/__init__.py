"""Finding, describing and reading TFRecord shards."""
