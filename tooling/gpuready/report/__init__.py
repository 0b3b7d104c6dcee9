"""Reports as a terminal table, JUnit XML, Markdown or a web page."""
