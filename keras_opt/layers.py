"""Embedding layers whose gradients stay sparse on every backend."""

from keras_opt._tables.embedding import FastSlowEmbedding, SparseEmbedding
from keras_opt._tables.embedding_tables import EmbeddingTables

__all__ = ["EmbeddingTables", "FastSlowEmbedding", "SparseEmbedding"]

# A saved config records its class's module. Name this public one, so that saved models still load
# after the private modules move.
for _name in __all__:
    globals()[_name].__module__ = __name__
