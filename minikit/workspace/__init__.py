"""All that knows of shells, git and files. `workspace.Workspace` is the way in."""
