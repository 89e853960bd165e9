HOST = "db.internal"
PORT = 9000
DEBUG = False
