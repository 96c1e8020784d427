from lakeflow_cdc.cli import entry_points

if __name__ == "__main__":
    entry_points.pause()
