from anchordlm.recipes.checks import check_plugin_options as check_plugin_options  # MOVED
