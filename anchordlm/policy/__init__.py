"""The kinds of policy, for inference. `training` trains them."""
