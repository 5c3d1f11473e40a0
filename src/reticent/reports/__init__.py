"""Tables, figures, HTML pages and animations from saved runs."""
