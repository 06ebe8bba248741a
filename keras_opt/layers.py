"""Embedding layers whose gradients stay sparse on every backend."""

from keras_opt._tables.embedding import FastSlowEmbedding, SparseEmbedding
from keras_opt._tables.embedding_tables import EmbeddingTables

__all__ = ["EmbeddingTables", "FastSlowEmbedding", "SparseEmbedding"]
