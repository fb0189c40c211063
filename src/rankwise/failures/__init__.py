"""From what a stuck or dead job left behind to the culprit and the cause."""
