HOST = "db.internal"
PORT = 8080
DEBUG = False
