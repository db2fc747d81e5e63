"""Progress bars, notebook displays, and the shared parts of plots and HTML reports."""
