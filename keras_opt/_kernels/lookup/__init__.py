"""The pooled embedding lookup, on the core and on keras.ops."""
