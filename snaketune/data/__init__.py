"""From users' files to token arrays with loss masks, and to prompts with gold answers."""
