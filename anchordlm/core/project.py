from anchordlm.core.task import Project as Project  # noqa  # MOVED
