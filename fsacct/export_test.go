package fsacct

// HasSettled lets a test wait until the reader trusts a file's time stamp.
var HasSettled = hasSettled
