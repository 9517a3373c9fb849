"""From a conversation to tokens.

- template: ChatTemplate
- abilities: Ending
- builder: PromptBuilder, Prompt
- limits: TokenLimit
"""
