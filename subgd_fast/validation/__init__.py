"""Task families and experiments, written against the public interface alone."""
