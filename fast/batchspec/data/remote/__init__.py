"""Files at URLs, which fsspec reaches, and the local cache of them."""
