"""From a conversation to tokens.

- template: ChatTemplate
- builder: PromptBuilder, Prompt
- limits: TokenLimit
"""
