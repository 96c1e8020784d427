from lakeflow_cdc.cli.main import main

main()
