from anchordlm.rewards.languages.toolchains import blank_comments_and_strings as bare  # noqa  # MOVED
