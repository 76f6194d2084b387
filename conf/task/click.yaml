name: click
