from hotzone.server.cli.main import app

app(prog_name="hotzone")
