"""The pooled output of a frozen backbone: computed at most once for an image, and kept in the cache."""
