"""Writing a listing of images as TFRecord shards, into a folder, the cache or a bucket."""
