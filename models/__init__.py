"""Models: their configs, weights and tokenizers, and one decoder for them all.

- decoder: Decoder
- tokenizer: load_tokenizer, TokenBytes, encode_raw
- control_tokens: ControlTokens
- states: states_of
- footprint: Footprint
- errors: ModelError
"""
