"""The parts that a decoder is built from.

- stream: Stream, Sublayer
- sublayers: MixerSublayer, FeedForwardSublayer
- embeddings: Embedding, PerLayerEmbeddings
"""
