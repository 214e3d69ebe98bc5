"""An analysis as a folder of tables and figures with one HTML page, as the commands write it."""
