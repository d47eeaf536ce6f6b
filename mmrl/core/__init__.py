"""The nouns and the registries that every other package uses: samples, groups, tokens, tasks and errors."""
