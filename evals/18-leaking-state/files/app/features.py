def enable(settings, feature):
    if feature not in settings["features"]:
        settings["features"].append(feature)
